# Decoding with a network. `senone decode --help` lists the settings.
