"""What is done to a caption before it is encoded."""

import re

# The openings that finetrainers removes under the same option.
_OPENING = re.compile(
    r"In (the|this) video,|In this video clip,|In the clip,|Caption:"
    r"|((This|The) (video|clip|image|picture)|The animation) "
    r"(shows|depicts|features|captures|highlights|introduces|presents)\b"
)


def final_caption(caption: str, id_token: str | None, removes_opening: bool) -> str:
    caption = " ".join(caption.split())
    if removes_opening and (opening := _OPENING.match(caption)):
        caption = caption[opening.end() :].strip() or caption
    return f"{id_token} {caption}" if id_token else caption
