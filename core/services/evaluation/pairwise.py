"""A judge's verdict on two replies, asked in both orders."""

from ...common.errors import CancelledError, GreenroomError
from ...data.dialects.messages import Messages
from ...rollouts import judge_prompts as talk
from ...rollouts.judge import Judge
from ...schema.budget import CapReachedError
from ...schema.evaluation import ItemResult


class PairJudge(Judge):
    def prefer(self, opening: Messages, own: ItemResult, other: ItemResult) -> ItemResult:
        """`own`, scored by the share of the two orders that it wins. A judge that favours a place gives one half."""
        if problem := own.note or other.note:
            return own.model_copy(update={"note": problem})
        if own.reply == other.reply:
            return own.model_copy(update={"score": 0.5, "note": "The replies are the same."})
        pair = [[*map(talk.shown, opening), {"role": "assistant", "content": one.reply}] for one in (own, other)]
        try:
            verdicts = self._recall_or_ask(pair), self._recall_or_ask(pair[::-1])[::-1]
        except (CapReachedError, CancelledError):
            raise
        except (talk.BadReplyError, GreenroomError) as error:
            why = f"its reply could not be used, because {error}." if isinstance(error, talk.BadReplyError) else error
            return own.model_copy(update={"note": f"{self._model} could not judge: {why}", "failed": True})
        wins = [(mine > theirs) + (mine == theirs) / 2 for (mine, _), (theirs, _) in verdicts]
        said = " ".join(dict.fromkeys(explanation for (_, explanation), _ in verdicts))
        return own.model_copy(update={"score": sum(wins) / 2, "note": said})
