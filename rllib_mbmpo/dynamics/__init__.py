"""The learned model of the env. Other packages predict through `model.LearnedModel` alone."""
