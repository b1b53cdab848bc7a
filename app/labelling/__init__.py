"""`mixserve label`: a local page for labelling images with active learning."""
