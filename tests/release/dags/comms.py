"""A user's own module, named like a folder of the checkout."""


def greet(order):
    return f"order {order}"
