"""From the `episode` section to what plays the episodes: an environment or an outside agent. No JAX."""

from tpu_grpo.config.schema import Config, Episodes
from tpu_grpo.episodes.actions import parse_action
from tpu_grpo.episodes.environment import EnvironmentPlayer
from tpu_grpo.episodes.session import Player
from tpu_grpo.errors import RunError
from tpu_grpo.system.time_limit import Runner, TimeLimitReached
from tpu_grpo.system.user_code import describe_exception, load_callable


def load_player(config: Config) -> Player | None:
    """None where an episode is a single completion."""
    if config.episode.environment:
        return _environment_player(config.episode.environment, config.episode)
    if config.episode.played:
        from tpu_grpo.agents.agent import AgentPlayer  # it brings a web server

        return AgentPlayer(config)
    return None


def check_health(settings: Episodes) -> None:
    """Calls `episode.health_check`, if there is one. A false result, an exception or a hang stops the run."""
    spec = settings.health_check
    if not spec:
        return
    function, runner = load_callable(spec, "episode.health_check"), Runner()
    slow = f"The health check {spec} took longer than episode.timeout ({settings.timeout:g} s)."
    try:
        healthy = runner.call(lambda: runner.resolve(function()), settings.timeout, slow)
    except TimeLimitReached:
        raise RunError(slow) from None
    except Exception as error:  # The user's code.
        raise RunError(f"The health check raised {describe_exception(error, function)}.") from error
    finally:
        runner.close()
    if healthy is not None and not healthy:
        raise RunError(f"The health check {spec} returned {healthy!r:.60}.")


def _environment_player(spec: str, settings: Episodes) -> EnvironmentPlayer:
    environment = load_callable(spec, "episode.environment", classes=True)
    parser = None
    if settings.parser:
        parser = load_callable(settings.parser, "episode.parser", {"parse_action": parse_action})
    args = dict(settings.args)
    for key, value in settings.args.items():
        if key.endswith("_fn") and isinstance(value, str):
            args[key] = load_callable(value, f"episode.args.{key}")
    return EnvironmentPlayer(environment, args, parser, settings.max_turns)
