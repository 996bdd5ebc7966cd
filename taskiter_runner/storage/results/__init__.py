"""Results: how they are stored in pages, and how a downstream task reads them."""
