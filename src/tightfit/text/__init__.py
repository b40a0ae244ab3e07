"""Everything between text and token ids: tokenizers, chat templates, output parsers and structured output.

Input:   `chat_renderer` adapts a conversation to a `chat_template`, and `tokenizer` encodes the result.
Output:  `detokenizer` streams text, and `output_parser` splits a chat answer into reasoning, content and tool calls.
Masks:   `lark_grammar` turns schemas and tools into a grammar, which llguidance enforces on the logits.

A *special token* is one that only a chat template may write, such as `<|im_start|>`. A *marker* is any string that
delimits part of an answer, such as `<think>`. It may be a special token, an added token or ordinary text.
"""
