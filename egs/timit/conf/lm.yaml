order: 2
