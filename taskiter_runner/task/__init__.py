"""One try of an iterated task: it connects the layers below, and concludes."""
