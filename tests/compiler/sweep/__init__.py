"""Paddle's operators, converted one setting at a time and compared with Paddle."""
