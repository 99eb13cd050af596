FACTOR = 1


def scaled(number):
    return number * FACTOR
