"""Publishing a version to the Hugging Face Hub."""

from pydantic import Field

from ..common.records import Input, Record


class PreviewRequest(Input):
    target: str


class PublishRequest(PreviewRequest):
    repo: str = Field(max_length=300, description="OWNER/NAME, or NAME under the token's account.")
    public: bool = Field(default=False, description="Needed to make a public repository, or to add to one.")


class PublicationPreview(Record):
    """What publishing a version would upload."""

    target: str = Field(description="NAME@VERSION. Publish this, in case the live version changes meanwhile.")
    text: str = Field(description="README.md, exactly as it would go up.")
    files: dict[str, int] = Field(description="Each file's size in bytes, by its name.")
    warnings: list[str] = []


class Publication(Record):
    url: str
    repo: str
    target: str
    public: bool
    commit: str
    warnings: list[str] = []

    @property
    def summary(self) -> str:
        return f"Published {self.target} to the {'public' if self.public else 'private'} repository {self.url}"
