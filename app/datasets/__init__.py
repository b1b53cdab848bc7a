"""Discovery of the images and labels of a dataset, from class directories or label tables."""
