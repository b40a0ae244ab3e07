"""OpenAI's Responses API, as a translation to and from the engine's chats."""
