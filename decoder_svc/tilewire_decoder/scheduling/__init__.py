"""What runs when. Plain objects, without sockets, clocks or tensors."""
