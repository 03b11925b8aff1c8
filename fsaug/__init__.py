"""Few-shot GAN augmentation, and the `fsaug` command."""
