"""GPU products of unquantized x by quantized weights."""
