"""Metrics that compare generated and real images: FID, precision, recall and their extractors."""
