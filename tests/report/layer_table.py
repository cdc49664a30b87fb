"""Read the layer table of a page, and the same figures from the terminal."""

import re


def titles(page):
    return page.locator("#layers thead th").all_text_contents()


def column(page, title):
    """The cells under a title, also if the window is too narrow for them."""
    return page.locator(f"#layers .line > :nth-child({titles(page).index(title) + 1})").all_text_contents()


def total(page, title):
    return page.locator("#layers tfoot td").nth(titles(page).index(title) - 2).text_content()


def row(page, name):
    """A row with its remarks and its detail."""
    return page.locator("#layers tbody").nth(column(page, "Layer").index(name))


def sort_by(page, title):
    page.locator("#layers thead").get_by_role("button", name=title, exact=True).click()


def cards(page):
    return page.locator(".card:visible")


def words(text):
    return " ".join(text.split())


def printed_times(text):
    """The ms, share and name of each row in the first table that `profile` printed."""
    lines = text.split("\n\n")[0].splitlines()[1:]
    return [re.fullmatch(r" *(\S+) +(\S+) +[█# ]*(.*)", line).groups() for line in lines]


def shown_times(page, side=""):
    cells = zip(column(page, f"{side}ms"), column(page, f"{side}Share"), column(page, "Layer"), strict=True)
    return [(ms, share or "-", name) for ms, share, name in cells]


def missing_from_card(card, lines):
    """The lines of the terminal that a card does not repeat."""
    text = words(" ".join(card.locator(".headline, .obstacle, dt, dd, li").all_text_contents()))
    return [line for line in lines if words(line.removeprefix("Verdict")) not in text]
