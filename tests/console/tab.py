"""What the tests do in a browser's tab."""

from playwright.sync_api import expect


def visit(page, server):
    page.goto(server.url)
    expect(page.locator("#state")).to_have_text("Serving")


def readings(page, chart):
    return page.get_by_role("figure", name=chart).locator("b")
