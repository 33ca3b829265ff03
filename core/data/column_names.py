"""The column names in common use for each role, as `column_key` spells them."""

MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat")
TRAJECTORY = ("trajectories", "trajectory", "stepsjson", "steps")
SYSTEM = ("system", "systemprompt", "systemmessage")
PROMPT = ("prompt", "instruction", "question", "taskprompt", "query", "problem", "user", "human", "userprompt")
RESPONSE = ("response", "completion", "output", "answer", "finaloutput", "reply", "assistant", "solution")
CHOSEN = ("chosen", "chosenresponse", "responsechosen", "preferred")
REJECTED = ("rejected", "rejectedresponse", "responserejected")
REWARD = ("reward", "label", "ktotag", "score", "rating")
TEXT = ("text", "content", "document")

# These play the role only where no column above does.
LIKE_PROMPT = ("input", "text", "message", "sentence", "utterance", "q")
LIKE_RESPONSE = ("target", "label", "category", "intent", "class", "queue", "a")

# These have no role of their own in a map, and go with the columns that do.
INSTRUCTION_INPUT = ("input", "context")
GROUP = ("group", "groupid", "scenarioid")
REASONING = ("reasoningcontent", "reasoning", "thinking")
COMPANIONS = (*GROUP, *REASONING, "tools", "functions", "history", "metadata")

# These join the prompt where its roles are guessed: the first before it, the second after it.
PASSAGE = ("context", "contexts", "passage", "passages", "document", "documents", "article", "story", "paragraph",
           "background", "evidence", "knowledge", "sqlcontext", "schema", "table", "text", "content")  # fmt: skip
AFTER_PROMPT = ("input", "choices", "options")

SHEET = "sheet"
"""The column that names each row's sheet, where several are read."""
SPLIT = ("split", "datasplit", "set", "subset", "partition", SHEET)

METADATA = ("id", "idx", "index", "uuid", "url", "source", "title", "date", "timestamp", "meta", "metadata",
            "language", "column1", "unnamed0", "indexlevel0")  # fmt: skip

KNOWN_COLUMNS = frozenset(
    (*MESSAGES, *TRAJECTORY, *SYSTEM, *PROMPT, *RESPONSE, *CHOSEN, *REJECTED, *REWARD, *TEXT, *LIKE_PROMPT,
     *LIKE_RESPONSE, "tools", "llmcalls", "sharedprefix")
) - {"q", "a"}  # fmt: skip
