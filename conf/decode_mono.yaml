acwt: 0.083333
lattice_beam: 6
