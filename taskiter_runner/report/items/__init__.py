"""A task's items one by one, through REST: listing and searching them, and all that is known of one."""
