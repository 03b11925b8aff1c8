"""`fsaug augment`: augmentation of a user's data set, some of whose classes have few images."""
