# ruff: noqa: RUF001  (other alphabets are meant)
"""The built-in prompts of `--calibration self`, by the kind of text that they lead to. They are model-written."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class ChatPrompt(NamedTuple):
    """A user's message, and any tool that the model is offered with it."""

    message: str
    tool: Mapping[str, Any] | None = None


class TextKind(NamedTuple):
    """The prompts for one kind of text."""

    name: str
    openings: tuple[str, ...]
    """Beginnings of documents, which the model continues. None ends in a space, which belongs to the next token."""
    chats: tuple[ChatPrompt, ...]


def _chats(*messages: str) -> tuple[ChatPrompt, ...]:
    return tuple(ChatPrompt(message) for message in messages)


def _tool_chat(message: str, *, name: str, description: str, **parameter_types: str) -> ChatPrompt:
    properties = {parameter: {"type": type} for parameter, type in parameter_types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(properties)}
    function = {"name": name, "description": description, "parameters": parameters}
    return ChatPrompt(message, tool={"type": "function", "function": function})


SYSTEM_MESSAGES = (
    "You are a helpful assistant.",
    "Answer fully and accurately.",
    "Be specific, and give examples.",
    "You are an expert who explains things well.",
    "Reply in the user's language.",
)
"""A chat begins with one of these, since a template's own default may be long, and would be the same in every chat."""

PROSE = TextKind(
    "prose",
    openings=(
        "The siege began in the spring of 1683, when",
        "She had not opened the letter. It lay on the kitchen table for three days, until",
        "Abstract\n\nWe measured the effect of soil temperature on",
        "LONDON, March 4 - Shares in the country's largest",
        "The band's third studio album was recorded in 1994 at",
        "The river rises in the northern highlands and flows for 340 kilometres (210 mi) through",
        "A 58-year-old man came to the emergency department with",
        "7.2 Termination. Either party may end this Agreement if",
        "With ten minutes left and the score at 2-2, the visitors",
        "Born in Lagos in 1931, the youngest of six children, she",
        "The species was first described in 1847. Adults have",
        "It is often said that free will and determinism cannot both be true. But",
        "Ingredients\n\n- 400 g dried chickpeas\n-",
        '"You told them where we were," he said.\n\n"I',
        "The film opened to mixed reviews. Critics praised",
        "After the general election, the new coalition government",
        "When a massive star runs out of fuel, its core",
        "Day 4: We left the hostel before dawn and",
        "The cathedral's west front, rebuilt after the fire, is",
        "Central banks raise interest rates in order to",
        "The game is set in an open world, in which the player",
        "The aircraft entered service in 1952, and was powered by",
    ),
    chats=_chats(
        "Write an encyclopedia article about the Mali Empire.",
        "Tell a ghost story that takes place on a night train.",
        "How do vaccines train the immune system?",
        "Write a news report on a hurricane's landfall, with figures and quotations.",
        "Compare Stoicism with Buddhism.",
        "Write a short biography of a famous composer, with dates and places.",
        "Why did the Bronze Age civilizations of the Mediterranean collapse?",
        "Write a poem about a city in the rain.",
        "Explain how a lithium-ion battery ages.",
        "Review a novel of the nineteenth century, and summarize its plot.",
        "Describe the geography and the economy of Peru.",
        "Argue for and against a tax on land values.",
        "Write a scene in which two sisters quarrel over a will.",
        "What is the difference between a patent, a trademark and a copyright?",
        "Tell the history of the Olympic marathon.",
        "How are mountain ranges formed?",
        "Write the opening of a science fiction story about a failing colony.",
        "What changed in painting between 1860 and 1920?",
        "Write a quarterly report for a shipping company.",
        "How do children learn their first language?",
    ),
)

CODE = TextKind(
    "code",
    openings=(
        "import os\nimport re\nfrom collections import defaultdict\n\n\nclass",
        "#include <stdio.h>\n#include <stdlib.h>\n#include <string.h>\n\nstatic int",
        "'use strict';\n\nconst path = require('path');\n\nasync function",
        "use std::collections::HashMap;\n\n#[derive(Debug, Clone)]\npub struct",
        'package main\n\nimport (\n\t"context"\n\t"net/http"\n)\n\nfunc',
        "import java.util.List;\n\npublic final class OrderService {\n    private final",
        "#!/usr/bin/env bash\nset -euo pipefail\n\nfor",
        "CREATE TABLE invoices (\n    id BIGINT PRIMARY KEY,",
        "template <typename T>\nclass RingBuffer {\n public:\n  explicit",
        '<!DOCTYPE html>\n<html lang="en">\n<head>\n  <meta',
        "    def _resolve(self, name, default=None):\n        try:",
        "export interface Props {\n  items:",
        "apiVersion: apps/v1\nkind: Deployment\nmetadata:",
        "diff --git a/src/parser.c b/src/parser.c\n--- a/src/parser.c",
    ),
    chats=_chats(
        "Write a Python class for a least-recently-used cache. Give only the code.",
        "Implement Dijkstra's algorithm in C++.",
        "Write a React component for a table that can be sorted.",
        "Write an SQL query for each customer's three largest orders, and explain it.",
        "Why does this fail?\n\n```python\nfor key in counts:\n    if not counts[key]:\n        del counts[key]\n```",
        "Write a Rust function that parses a duration such as 1h30m, with tests.",
        "Write a worker pool in Go.",
        "Write a hash table in C, with open addressing.",
        "Write a Dockerfile and a shell script that deploy a small web service.",
        "Show a C# method that retries a request with exponential backoff.",
        "Train a small classifier with PyTorch.",
        "How do I undo a git rebase that I have already pushed?",
        "Write a JavaScript function that merges two nested objects.",
    ),
)

LANGUAGES = TextKind(
    "languages",
    openings=(
        "长江是中国最长的河流，它",
        "La ciudad fue fundada en el siglo XVI por",
        "Die Geschichte der Eisenbahn begann, als",
        "Il pleuvait depuis trois jours quand le facteur",
        "В начале двадцатого века русская литература",
        "その朝、駅に着くと、",
        "O governo anunciou nesta terça-feira que",
        "تعتبر الطاقة الشمسية من أهم",
        "भारत में मानसून का मौसम",
        "Per preparare un buon risotto bisogna",
        "한국의 전통 음식은",
        "Uit nieuw onderzoek blijkt dat",
        "Wczoraj wieczorem mieszkańcy miasta",
        "Việt Nam là một quốc gia nằm ở",
    ),
    chats=_chats(
        "Explique-moi comment fonctionne la photosynthèse.",
        "请写一篇短文，介绍人工智能对就业的影响。",
        "Escribe un cuento sobre un pescador y su nieta.",
        "Worauf sollte ich achten, wenn ich eine Wohnung miete?",
        "京都を三日間で回る旅行の計画を立ててください。",
        "Расскажи, почему на Земле меняются времена года.",
        "Quais foram as causas da independência do Brasil?",
        "Scrivi una lettera di reclamo a una compagnia aerea.",
        "İstanbul'un tarihini kısaca anlatır mısın?",
        "Bagaimana cara memulai usaha kecil di rumah?",
        "ما هي فوائد القراءة للأطفال؟",
        "Translate into French, German and Spanish: The museum is closed on Mondays, but its garden stays open.",
        "Proč je spánek důležitý pro zdraví?",
    ),
)

MATHEMATICS = TextKind(
    "mathematics",
    openings=(
        "Theorem. Every bounded sequence of real numbers has a convergent subsequence.\n\nProof.",
        "Question: A tank holds 1,260 litres and loses 35 litres an hour. When is it a quarter full?\nAnswer:",
        "\\begin{lemma}\nLet $G$ be a finite group and $H \\le G$. Then",
        "To evaluate $\\int_0^\\pi x^2 \\sin x \\, dx$, we",
        "A block of mass m = 2.5 kg slides down a slope of 30°. The",
        "| Year | Revenue | Growth |\n|---|---|---|\n| 2016 | 48,215 |",
        "The eigenvalues of a symmetric matrix",
    ),
    chats=_chats(
        "Solve 3x^2 - 14x + 8 = 0 step by step.",
        "Three dice are thrown. What is the probability that their sum is 11?",
        "Prove that the square root of 3 is irrational.",
        "I invest $4,750 at 3.8% a year, compounded monthly. How much do I have after 7 years?",
        "A triangle has sides 13, 14 and 15. Find its area and the radius of its incircle.",
        "Balance the combustion of propane, and find the mass of CO2 from 88 g of it.",
    ),
)

CONVERSATION = TextKind(
    "conversation",
    openings=(
        "Customer: Hi, my order was due last Friday and it still isn't here.\nAgent:",
        "ok so this is probably a dumb question but",
        "Interviewer: What made you give up that job?\nGuest: Well,",
        "Subject: Re: Thursday's meeting\n\nHi all,",
        "2 out of 5 stars. I really wanted to like this",
        "[21:04] <guest7> anyone know why my wifi drops every hour?\n[21:05] <",
        "A man walks into a bakery and asks",
    ),
    chats=_chats(
        "I had an awful day at work and can't switch off. Any advice?",
        "What can I cook with eggs, rice and half a cabbage?",
        "Pretend you're a ship's captain, and welcome me aboard.",
        "Make this more polite: Send me the files, you're late again.",
        "hey, give me some ideas for my dad's 60th birthday 🎉",
        "Help me plan a week of training for my first 10k.",
    ),
)

TOOLS = TextKind(
    "tools",
    openings=(
        '{\n  "status": "ok",\n  "results": [\n    {\n      "id":',
        "Task: Find the cheapest flight to Oslo.\nThought: I should search for flights.\nAction:",
        "$ curl -i -X POST https://api.example.com/v1/",
        '{"name": "search_documents", "arguments": {"query": "',
        "2023-11-02 08:14:55,301 INFO  [main] Starting server on port 8080\n2023-11-02",
        '<?xml version="1.0" encoding="UTF-8"?>\n<catalog>',
        "Traceback (most recent call last):\n  File",
    ),
    chats=(
        _tool_chat(
            "Will I need an umbrella in Nairobi this week?",
            name="get_forecast",
            description="Returns the weather for the coming days.",
            city="string",
            days="integer",
        ),
        _tool_chat(
            "Which ten products sold best last month?",
            name="run_sql",
            description="Queries the tables products and sales.",
            query="string",
        ),
        _tool_chat(
            "Tell team@example.com that the release has moved to Monday, and why that is good.",
            name="send_email",
            description="Sends a message.",
            to="string",
            body="string",
        ),
        _tool_chat(
            "Find the largest log files under /var.",
            name="shell",
            description="Runs a command, and returns its output.",
            command="string",
        ),
        _tool_chat(
            "How much is 250 euros in yen?",
            name="convert_currency",
            description="Converts at today's rate.",
            amount="number",
            currencies="string",
        ),
        _tool_chat(
            "Create a script that counts the words in a file.",
            name="write_file",
            description="Saves a text file.",
            path="string",
            content="string",
        ),
    ),
)

ROTATION = (PROSE, CODE, LANGUAGES, CONVERSATION, PROSE, MATHEMATICS, CODE, LANGUAGES, PROSE, TOOLS)
"""The chunks take their kinds from this in turn, so any ten in a row have them all."""
