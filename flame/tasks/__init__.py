"""What is trained. Each package registers its own task, and the core imports none of them."""
