# Narrow beams, since a study decodes many times.
beam: 9
lattice_beam: 3
max_active: 1000
