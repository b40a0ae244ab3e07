// Turns a conversation into the messages of Gradio's Chatbot, which renders each one as Markdown.

const FENCED_CODE = /^(?<indent>[ \t>]*(?:(?:[-+*]|\d+[.)]) +)?)(?<fence>`{3,}(?!.*`)|~{3,})[^]*?(?:\n[ \t>]*\k<fence>[`~]*[ \t]*$|(?![^]))/;
const INDENTED_CODE = /(?<=\n\n|(?<![^]))(?:(?: {4}|\t).*\n?)+/;
const INLINE_CODE = /(?<!`)(?<ticks>`+)(?!`).*?(?<!`)\k<ticks>(?!`)/;
const ESCAPED_CHARACTER = /\\./;
const AUTOLINK = /<https?:\/\/[^\s<>]*>/;
const TAG_OR_IMAGE = /<(?=[a-zA-Z/!?])|!(?=\[)/;
const MARKDOWN_PARTS = new RegExp(
  [FENCED_CODE, INDENTED_CODE, INLINE_CODE, ESCAPED_CHARACTER, AUTOLINK, TAG_OR_IMAGE].map(part => part.source).join("|"),
  "gm",
);
// A backslash would not do, since a bare URL before it takes it for its own last character.
const ENTITIES = new Map([["<", "&lt;"], ["\\<", "&lt;"], ["!", "&#33;"], ["\\!", "&#33;"]]);

/** Returns Markdown in which HTML is text, an image is a link and a diagram is code. Code is left as it is. */
function inertMarkdown(markdown) {
  const escaped = markdown.replace(MARKDOWN_PARTS, part => ENTITIES.get(part) ?? part);
  return escaped.replaceAll("```mermaid", "```Mermaid");
}

// Gradio puts its own address into the first `src="/file` of a message, even in code. So a comment comes first.
const FILE_SOURCE = 'src="/file';
const DECOY = /^<!--src="[^>]*file-->\n\n/;

function withDecoy(text) {
  return text.includes(FILE_SOURCE) ? `<!--${FILE_SOURCE}-->\n\n${text}` : text;
}

/** Returns one line of HTML that shows `text` exactly. Markdown leaves such a line alone. */
function plainText(text, className) {
  const escaped = text.replace(/[&<>\r\n]/g, character => `&#${character.charCodeAt(0)};`);
  return `<div class="plain ${className}">${escaped}</div>`;
}

function chatbotMessage(role, text, metadata = null) {
  return { role, metadata, content: [{ type: "text", text: withDecoy(text) }] };
}

function chatbotMessages(conversation) {
  return conversation.turns.flatMap((turn, index) => {
    const messages = [chatbotMessage("user", plainText(turn.user, index < conversation.droppedTurns ? "dropped" : "kept"))];
    if (turn.reasoning) {
      const isThinking = conversation.pending && turn === conversation.turns.at(-1) && !turn.content;
      const metadata = { title: "Reasoning", status: isThinking ? "pending" : "done" };
      messages.push(chatbotMessage("assistant", inertMarkdown(turn.reasoning), metadata));
    }
    if (turn.content) {
      messages.push(chatbotMessage("assistant", inertMarkdown(turn.content)));
    }
    return [...messages, ...turn.notices.map(notice => chatbotMessage("assistant", plainText(notice, "remark")))];
  });
}
