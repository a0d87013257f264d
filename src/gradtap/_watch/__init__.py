"""`watch`: follows a training run step by step, and writes what it finds to a folder."""
