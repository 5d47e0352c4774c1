import pytest

from jinfer.loading import start_engine
from jinfer.options.drafts import DraftOptions
from jinfer.options.engine import EngineOptions
from jinfer.options.model import ModelOptions
from tests.lengths import longer
from tests.serving.http.support import running

# It has the parts of Qwen3.5's template that decide how a reply is read: open thinking, and the tool format.
THINKING_TEMPLATE = """\
{% for tool in tools or [] %}{{ tool | tojson }}
{% endfor %}
{% for turn in messages %}<|im_start|>{{ turn.role }}
{% if turn.reasoning_content %}<think>{{ turn.reasoning_content }}</think>{% endif %}{{ turn.content }}
{%- for call in turn.tool_calls or [] %}<tool_call>
<function={{ call.function.name }}>
{% for key, value in call.function.arguments | items %}<parameter={{ key }}>
{{ value }}
</parameter>
{% endfor %}</function>
</tool_call>{% endfor %}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}{{ reasoning_effort }}<|im_start|>assistant
<think>
{% if enable_thinking is false %}{{ '\\n</think>\\n\\n' }}{% endif %}{% endif %}"""


@pytest.fixture(scope="session")
def engine(tiny_file):
    """Without drafts, so that a step is one token."""
    model = ModelOptions(model=str(tiny_file("qwen3", "q8_0")), threads=1)
    model = model.take({"override_kv": longer(model.model, 8192)})
    engine = start_engine(model, EngineOptions(ctx_size=8192, cache_ram=0), DraftOptions(spec_type=()))
    yield engine
    engine.close()


@pytest.fixture(scope="session")
def _server(engine):
    with running(engine, metrics=True, sse_ping_interval=1, alias="first,second", tags="small") as server:
        yield server


@pytest.fixture
def server(_server):
    """It has the real engine and the file's template, until the test loads others."""
    _server.load()
    return _server


@pytest.fixture(scope="session")
def thinking(tmp_path_factory):
    """The chat options of a model that thinks and calls tools."""
    path = tmp_path_factory.mktemp("template") / "thinking.jinja"
    path.write_text(THINKING_TEMPLATE)
    return {"chat_template_file": path}
