# The language model that is estimated from text. `senone train-lm --help` lists the settings.
