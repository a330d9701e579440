# `senone make-subwords --help` lists the settings.
