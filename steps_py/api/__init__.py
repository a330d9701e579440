"""The implementation of `import senone`: load_model, Recognizer, and their result types."""
