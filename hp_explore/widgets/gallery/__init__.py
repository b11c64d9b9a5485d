"""The calls that the explorer opens without a model: examples, typed ones and saved ones."""
