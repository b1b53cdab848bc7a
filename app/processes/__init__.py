"""The processes behind `mixserve serve`."""
