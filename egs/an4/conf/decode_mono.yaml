beam: 20
lattice_beam: 10
