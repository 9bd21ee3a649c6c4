"""Reading audio, and the features that models take."""
