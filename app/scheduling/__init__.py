"""Cost-based fair scheduling of requests on threads. Independent of images and models."""
