"""Which call format a chat template is taken to teach."""

from engine.text.tool_calls import FORMATS, recognise_format


def test_xml_inside_hermes_tags_is_not_taken_for_hermes():
    assert recognise_format('<tool_call>\n{"name": ') is FORMATS["hermes"]
    assert recognise_format("<tool_call>\n<function=") is None
