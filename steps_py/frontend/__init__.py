"""The serialisable chain of stages from audio to a model's input features."""
