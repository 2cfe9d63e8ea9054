"""Usage: python forward.py [HOST:PORT]

Passes four tokens through every layer of a server, and prints the mean size of each output. A torch
tensor, on the CPU or a GPU, would do in place of the array.
"""

import sys

import expertd
import numpy as np

client = expertd.Client(sys.argv[1] if len(sys.argv) > 1 else "127.0.0.1:50051")
model = client.describe()
x = np.arange(4 * model.hidden_size, dtype=np.float32).reshape(4, -1) % 17 / 8 - 1

for layer in model.layers:
    y = client.forward(layer, x, router_input=x if model.needs_router_input else None)
    print(f"layer {layer}: {np.abs(y).mean():g}")
