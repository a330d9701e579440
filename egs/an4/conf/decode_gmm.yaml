first_beam: 16
beam: 20
lattice_beam: 10
