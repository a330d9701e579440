# The lexicon transducer. `senone prepare-lang --help` lists the settings.
