# Monophones leave so many close paths that a wider lattice takes hours to determinise.
lattice_beam: 3
