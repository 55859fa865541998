"""A user's own task. The stored labels and results name this module, so it cannot move."""


def utility(row, answer):
    return sum(map(ord, answer + row["question"])) % 3 > 0
