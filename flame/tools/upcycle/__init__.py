"""`flame upcycle`: `matching` finds a dense model's mixture, and `writing` saves it."""
