"""The shell for chips without wgmma, on cp.async, ldmatrix and mma.sync, and its products."""
