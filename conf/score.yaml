# The grid of weights that scoring tries on dev. `senone score --help` lists the settings.
