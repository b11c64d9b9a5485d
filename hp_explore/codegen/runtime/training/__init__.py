"""The functions that an exported file offers for a training job, in both of its formats."""
