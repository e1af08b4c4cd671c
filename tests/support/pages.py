"""Uses the dashboard's pages without a browser."""

import re
from html import unescape
from html.parser import HTMLParser

from tests.support.service import KEYS
from whicharm.plain.labels import reworded


def token(client, path):
    return re.search(r'name="csrf" value="(\w+)"', client.get(path).text)[1]


def sign_in(client, key, query="", **options):
    return client.post(f"/sign-in{query}", data={"key": key, "csrf": token(client, "/sign-in")}, **options)


def plain(page):
    return re.sub("</?bdi>", "", page)


def words(page):
    return " ".join(unescape(re.sub(r"<[^>]*>", "", page)).split())


def page_of(service, path="/experiments/test"):
    service.drain()
    sign_in(service.client, KEYS.admin[0])
    return plain(service.client.get(path).text)


class Inputs(HTMLParser):
    """What a browser would send of a page's inputs."""

    def __init__(self, page):
        super().__init__()
        self.values, self._open = {}, None
        self.feed(page)

    def handle_starttag(self, tag, attributes):
        given = dict(attributes)
        if tag in ("select", "textarea"):
            self._open = tag, given["name"]
            self.values[given["name"]] = ""
        elif tag == "option" and "selected" in given:
            self.values[self._open[1]] = given["value"]
        elif tag == "input" and (given.get("type") != "radio" or "checked" in given):
            self.values[given["name"]] = given.get("value", "")

    def handle_data(self, data):
        if self._open and self._open[0] == "textarea":
            self.values[self._open[1]] += data.replace("\n", "\r\n")

    def handle_endtag(self, tag):
        if tag in ("select", "textarea"):
            self._open = None


def section(page, name):
    """Returns the words of the card with that id, without those that say what its columns mean."""
    found = re.search(rf'id="{name}"[^>]*>(.*?)</(section|details)>', page, re.DOTALL)[1]
    return words(re.sub(r"<span [^>]*popover>.*?</span>", "", found, flags=re.DOTALL).replace("<t", " <t"))


def as_said(message):
    """Returns one of the API's messages in a page's words, in lower case and without its punctuation."""
    return re.sub("[`:]", "", reworded(message)).lower()


def open_form(service, path):
    """Returns a function that sends the form as it is now, with some of its inputs changed."""
    values = Inputs(page_of(service, path)).values
    return lambda changes=(): service.client.post(path, data=values | dict(changes))


def mistakes(reply):
    return [words(each) for each in re.findall(r'<li><a href="#[^"]*">(.*?)</a></li>', reply.text)]
