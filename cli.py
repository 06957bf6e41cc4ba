"""The `tidelog` command. Each command parses, calls and prints.

Commands import what they need when they run, so that the quick ones start quickly.
"""

import os
import sys
import time
from collections.abc import Callable
from functools import reduce
from typing import Any, NoReturn, TypeVar

import click

from .model.errors import OutcomeUnknownError, TidelogError, TooFewCopiesError
from .model.policies import PRIORITIES
from .model.settings import OPTIONS
from .model.units import parse_duration, parse_moment
from .model.version import VERSION
from .tools.common.connecting import open_bus
from .tools.common.extras import require_extra
from .tools.common.terminal import (
    flush_or_silence_stdout,
    print_json,
    replace_closed_streams,
    say,
    silence_stdout,
)
from .transport.directory.layout import NodeDirectory

F = TypeVar("F", bound=Callable[..., Any])

EXIT_FAILED, EXIT_USAGE, EXIT_UNKNOWN, EXIT_INTERRUPTED = 1, 2, 3, 130

ONE_EVENT_OPTIONS = "data", "text", "subject", "id", "ext", "expect"
FILE_OPTIONS = (
    *("format", "id_field", "type_field", "subject_field", "time_field"),
    *("encoding", "delimiter", "skip_rows", "day_first", "timezone", "rejects"),
)

dir_option = click.option(
    "--dir",
    "directory",
    type=click.Path(),
    callback=lambda context, option, path: NodeDirectory(path),
    help="The node's directory.  [default: $TIDELOG_DIR, else ./tidelog-data]",
)
url_option = click.option(
    "--url", metavar="URL", help="Reach tidelog://HOST:PORT/NODEKEY, using the key in --dir."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON.")


def duration_option(name: str, help: str, default: str | None = None) -> Callable[[F], F]:
    return click.option(
        name, type=parse_duration, metavar="TIME", default=default, show_default=True, help=help
    )


def patterns_option(name: str, help: str) -> Callable[[F], F]:
    return click.option(name, metavar="PATTERN", multiple=True, help=f"{help} May be repeated.")


def settings_options(command: F) -> F:
    for name, option in reversed(OPTIONS.items()):
        flag = "--" + name.replace("_", "-")
        command = click.option(flag, metavar=option.metavar, help=option.help)(command)
    return command


def together(*options: Callable[[F], F]) -> Callable[[F], F]:
    return lambda command: reduce(lambda made, option: option(made), reversed(options), command)


def link_options(command: F) -> F:
    return together(
        patterns_option("--channel", "Both send and receive these channels."),
        patterns_option("--send", "Let the peer have these channels."),
        patterns_option("--receive", "Take these channels from the peer."),
        click.option(
            "--ping", metavar="TIME", help="How long an idle link stays silent.  [default: 3s]"
        ),
        click.option(
            "--linger", metavar="TIME", help="How long events wait to share a page.  [default: 0s]"
        ),
        click.option(
            "--budget",
            metavar="SIZE/TIME",
            multiple=True,
            help="The most that the link carries, as in 50MB/30d or 20kB/s. May be repeated.",
        ),
    )(command)


def start_options(start: str) -> Callable[[F], F]:
    return together(
        click.option("--after", metavar="CURSOR", help=f"{start} after this cursor."),
        click.option("--since", metavar="TIME", help=f"{start} at 1h ago, a date, or RFC 3339."),
        click.option(
            "--last", metavar="N", type=click.IntRange(0), help=f"{start} with the last N events."
        ),
    )


def given(settings: dict[str, str | None]) -> dict[str, str]:
    return {name: value for name, value in settings.items() if value is not None}


def example(*lines: str) -> str:
    return "\b\nExample:\n" + "\n".join(f"  {line}" for line in lines)


class Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)

    def invoke(self, ctx: click.Context) -> Any:
        # Click would report both as failures.
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            silence_stdout()
        except KeyboardInterrupt:
            sys.exit(EXIT_INTERRUPTED)


@click.group(
    cls=Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog=example(
        "tidelog start", "tidelog publish orders '{\"total\": 12}'", "tidelog read orders"
    ),
)
@click.version_option(VERSION, message="tidelog %(version)s")
def tidelog() -> None:
    """A durable event bus for machines that crash and networks that drop."""


# The node


@tidelog.command(epilog=example("tidelog run --name hub --listen 0.0.0.0:7400"))
@dir_option
@settings_options
def run(directory: NodeDirectory, **settings: str | None) -> None:
    """Run a node in the foreground. It drains on SIGTERM and Ctrl-C."""
    from .transport.directory.launch import Orders

    command = Orders(given(settings)).command(str(directory.path))
    os.execv(command[0], command)


@tidelog.command(epilog=example("tidelog start --dir /var/lib/tidelog"))
@dir_option
@settings_options
def start(directory: NodeDirectory, **settings: str | None) -> None:
    """Start a node in the background, and return when it is ready."""
    from .client import NodeUnavailableError
    from .client.node import launch
    from .transport.directory.config import load_settings
    from .transport.directory.launch import EXIT_FATAL
    from .transport.directory.restores import restore_warning

    restored = restore_warning(directory)
    try:
        process, address = launch(directory, given(settings), parent_pid=None)
    except TidelogError as error:
        status = EXIT_FAILED if isinstance(error, NodeUnavailableError) else EXIT_FATAL
        fail(error.code, str(error), status)
    listening = f", listening on {address}" if address else ""
    if not address and (listen := load_settings(directory, given(settings)).listen):
        listening = f", not listening on {listen} yet. `tidelog status` says why"
    say(f"started a node in {directory.path} (pid {process.pid}){listening}")
    if restored:
        say(f"warning: {restored}.")


@tidelog.command(epilog=example("tidelog stop --dir /var/lib/tidelog"))
@dir_option
def stop(directory: NodeDirectory) -> None:
    """Stop the node, and return when every process is gone."""
    from .client.node import stop_node

    directory.require()
    say("stopped" if stop_node(directory) else f"no node is running in {directory.path}")


@tidelog.command(epilog=example("tidelog status --json | jq .peers"))
@json_option
@url_option
@dir_option
def status(as_json: bool, url: str | None, directory: NodeDirectory) -> None:
    """Show problems, peers, actors and channels. Exit 1 if the node is unhealthy."""
    with open_bus(directory, url) as bus:
        report = bus.status()
    if as_json:
        print_json(report)
    else:
        from .tools.node.status import print_status

        print_status(report)
    sys.exit(0 if report["healthy"] else EXIT_FAILED)


@tidelog.group(cls=Commands, epilog=example("tidelog config show"))
def config() -> None:
    """See settings, and change them so that they outlive a restart."""


@config.command("show", epilog=example("tidelog config show --json"))
@json_option
@dir_option
def config_show(as_json: bool, directory: NodeDirectory) -> None:
    """Show each setting in force, and where it came from."""
    from .tools.node import settings

    settings.show(directory, as_json)


@config.command("set", epilog=example("tidelog config set retention_size 2GB"))
@click.argument("key")
@click.argument("value")
@dir_option
def config_set(key: str, value: str, directory: NodeDirectory) -> None:
    """Write a setting to tidelog.toml. `tidelog start --help` describes them."""
    from .tools.node import settings

    settings.change(directory, key, value)


@config.command("unset", epilog=example("tidelog config unset retention_size"))
@click.argument("key")
@dir_option
def config_unset(key: str, directory: NodeDirectory) -> None:
    """Put a setting back to its default."""
    from .tools.node import settings

    settings.unset(directory, key)


@tidelog.command(epilog=example("tidelog audit --follow | jq -r .message"))
@click.option("--follow", is_flag=True, help="Keep printing new records.")
@dir_option
def audit(follow: bool, directory: NodeDirectory) -> None:
    """Print audit records as JSON Lines: timeouts, restarts, refused keys."""
    from .tools.node.audit_trail import audit_records

    for record in audit_records(directory, follow):
        print_json(record)


# Events


@tidelog.command(
    epilog=example(
        "tidelog publish orders '{\"total\": 12}' --type order.placed --subject alice",
        "tidelog publish orders --file orders.jsonl",
    )
)
@click.argument("channel")
@click.argument("data", required=False)
@click.option("--text", is_flag=True, help="Take DATA as text, even if it is JSON.")
@click.option("--type", help="The event's type.  [default: event]")
@click.option("--subject", help="What the event is about.")
@click.option("--id", help="Publishing one id twice stores it once.  [default: generated]")
@click.option("--source", help="Who publishes it.  [default: the node's name]")
@click.option("--ext", metavar="NAME=VALUE", multiple=True, help="An extension. May be repeated.")
@duration_option("--ttl", "Let it expire after this long. A pool then does not run it.")
@click.option(
    "--expect", metavar="CURSOR", help='Store only after this event of the subject, or "0".'
)
@click.option(
    "--copies",
    type=click.IntRange(1),
    metavar="N",
    default=1,
    help="Wait until N nodes have it, this one included.",
)
@click.option(
    "--file",
    type=click.Path(allow_dash=True),
    help="Publish each row of a file, or of - (standard input).",
)
@click.option(
    "--format",
    type=click.Choice(["jsonl", "json", "csv", "cloudevents", "bytes"]),
    help="The file's format. With bytes, it is one event.  [default: detected]",
)
@click.option("--encoding", metavar="NAME", help="The file's encoding, such as cp1252.")
@click.option("--delimiter", metavar="CHAR", help="What stands between a CSV file's cells.")
@click.option(
    "--skip-rows", type=click.IntRange(0), metavar="N", help="Pass over the first N lines."
)
@click.option("--day-first/--month-first", default=None, help="How to read a date like 10-03-2026.")
@click.option("--timezone", metavar="ZONE", help="For times that name none, as in Asia/Tokyo.")
@click.option("--rejects", type=click.Path(), help="Write each bad row to this file, and go on.")
@click.option("--id-field", metavar="FIELD", help="Take each event's id from this field.")
@click.option("--type-field", metavar="FIELD", help="Take its type from this field.")
@click.option("--subject-field", metavar="FIELD", help="Take its subject from this field.")
@click.option("--time-field", metavar="FIELD", help="Take its time from this field.")
@url_option
@dir_option
def publish(
    channel: str,
    copies: int,
    file: str | None,
    url: str | None,
    directory: NodeDirectory,
    **options: Any,
) -> None:
    """Store an event, and print its receipt. DATA is JSON if it parses, otherwise text."""
    context = click.get_current_context()
    for name in ONE_EVENT_OPTIONS if file else FILE_OPTIONS:
        del options[name]
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            (option,) = (own for own in context.command.params if own.name == name)
            flag = "DATA" if name == "data" else "/".join(option.opts + option.secondary_opts)
            raise click.UsageError(f"{flag} {'does not go with' if file else 'needs'} --file.")
    with open_bus(directory, url) as bus:
        if file:
            from .tools.importing import Options, import_file
            from .tools.publishing.copies import copied

            with copied(directory, url, channel, copies):
                print_json(import_file(bus, channel, file, Options(**options)))
        else:
            from .tools.publishing.arguments import make_event

            expect, ttl = options.pop("expect"), options.pop("ttl")
            try:
                event = make_event(**options)
                print_json(bus.publish(channel, event, expect=expect, copies=copies, ttl=ttl))
            except TooFewCopiesError as error:
                print_json(error.receipts[0])
                raise


@tidelog.command(
    epilog=example(
        "tidelog read 'orders.*' --type order.placed --follow --data",
        "tidelog read orders,refunds --since 7d --clock event --format csv",
    )
)
@click.argument("channel")
@start_options("Start")
@click.option("--until", metavar="TIME", help="End before this time.")
@click.option(
    "--clock",
    type=click.Choice(["arrival", "event"]),
    help="Which time --since and --until go by.  [default: arrival]",
)
@click.option("--latest", is_flag=True, help="Only each subject's latest event.")
@patterns_option("--type", "Only events of this type.")
@click.option("--subject", help="Only events with exactly this subject.")
@click.option("--limit", metavar="N", type=click.IntRange(0), help="End after N events.")
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events.")
@duration_option("--timeout", "Follow, but for no longer than this.")
@click.option(
    "--consumer", metavar="NAME", help="Go on where this name left off, and save its place."
)
@click.option("--data", "data_only", is_flag=True, help="Print each event's data alone.")
@click.option("--format", type=click.Choice(["cloudevents", "csv", "table"]), default="cloudevents")
@url_option
@dir_option
def read(
    channel: str,
    limit: int | None,
    follow: bool,
    timeout: float | None,
    consumer: str | None,
    data_only: bool,
    format: str,
    url: str | None,
    directory: NodeDirectory,
    **selection: Any,
) -> None:
    """Print events as CloudEvents JSON Lines, from the oldest kept.

    CHANNEL is a name or a pattern, or several with commas between them.
    """
    from .tools.reading import run

    starts = [name for name in ("after", "since", "last") if selection[name] is not None]
    period = given({name: selection.pop(name) for name in ("until", "clock")})
    timeout = float("inf") if follow and timeout is None else timeout
    is_history = consumer is None and timeout is None
    for is_wrong, complaint in (
        (len(starts) > 1, "give only one of --after, --since and --last."),
        (selection["latest"] and "since" in starts, "--latest does not go with --since."),
        (selection["latest"] and "last" in starts, "--latest does not go with --last."),
        (period and not is_history, "--until and --clock do not go with following or --consumer."),
        (data_only and format != "cloudevents", f"--data does not go with --format {format}."),
        (
            format == "csv" and timeout == float("inf") and limit is None,
            "CSV is printed when all its columns are known. End it with --timeout or --limit.",
        ),
    ):
        if is_wrong:
            raise click.UsageError(complaint)
    if not starts:
        selection["after"] = "0"
    elif consumer is not None:
        say(f"--{starts[0]} places only a new consumer. `tidelog consumer reset` moves one.")
    printer = run.make_printer(format, data_only)
    with open_bus(directory, url) as bus:
        if is_history:
            run.print_history(bus, channel, printer, limit, **selection, **period)
        else:
            run.follow(bus, channel, printer, limit, timeout, consumer, **selection)


@tidelog.group(cls=Commands, epilog=example("tidelog channel list"))
def channel() -> None:
    """See channels, and set their policies."""


@channel.command(
    "set",
    epilog=example(
        "tidelog channel set 'alarms.*' --until-peer hub --priority high",
        "tidelog channel set logs --age 7d --size 100MB",
        "tidelog channel set config --latest",
    ),
)
@click.argument("pattern")
@click.option("--age", metavar="TIME", help="Drop events this long after they arrived here.")
@click.option("--size", metavar="SIZE", help="Keep each channel below this, as published.")
@click.option("--latest/--no-latest", default=None, help="Keep only each subject's latest event.")
@click.option(
    "--until-peer",
    metavar="NAME",
    multiple=True,
    help="Remove nothing until this peer has it, or '*' for all. May be repeated.",
)
@click.option(
    "--until-consumer",
    metavar="NAME",
    multiple=True,
    help="Remove nothing until this consumer has committed it. May be repeated.",
)
@click.option(
    "--priority",
    type=click.Choice([*PRIORITIES, "none"]),
    help="The order on links. High is held back by no backlog, linger or budget.",
)
@dir_option
def channel_set(pattern: str, directory: NodeDirectory, **fields: Any) -> None:
    """Set a policy for the channels that match. Only the fields given change; none clears one."""
    from .tools.channels.policies import set_channel

    set_channel(directory, pattern, fields)


@channel.command("list", epilog=example("tidelog channel list --json"))
@json_option
@dir_option
def channel_list(as_json: bool, directory: NodeDirectory) -> None:
    """Show each channel's events, bytes and policy, and what waits for whom."""
    from .tools.channels.listing import print_channels

    print_channels(directory, as_json)


@channel.command("unset", epilog=example("tidelog channel unset 'alarms.*'"))
@click.argument("pattern")
@dir_option
def channel_unset(pattern: str, directory: NodeDirectory) -> None:
    """Remove the policy that was set for exactly this pattern."""
    from .transport.directory.edits import remove_policy

    remove_policy(directory, pattern)
    say(f"removed the policy of {pattern}")


# Consumers and the catalog


@tidelog.command(
    epilog=example(
        "tidelog work orders --consumer mailer --handler shop.mail:send",
        "tidelog work orders --consumer archive -- ./archive.sh",
    )
)
@click.argument("channel")
@click.argument("command", nargs=-1)
@click.option("--consumer", metavar="NAME", required=True, help="Whose position the pool keeps.")
@click.option("--handler", metavar="MODULE:FUNCTION", help="Call this with each event.")
@patterns_option("--type", "Only events of this type.")
@click.option("--subject", help="Only events with exactly this subject.")
@start_options("A new consumer starts")
@click.option(
    "--processes",
    type=click.IntRange(0),
    metavar="N",
    help="With 0, a --handler runs in this process.  [default: one per core]",
)
@click.option("--batch", type=click.IntRange(1), metavar="N", help="Hand over up to N at a time.")
@click.option("--drain", is_flag=True, help="End once no event waits.")
@duration_option("--job-timeout", "End a try that takes longer, and count it as failed.")
@duration_option("--grace", "At a stop, how long running jobs have to finish.", "30s")
@click.option("--attempts", type=click.IntRange(1), metavar="N", default=5, show_default=True)
@duration_option("--backoff", "The wait after a first failure. It doubles.", "1s")
@url_option
@dir_option
def work(
    channel: str,
    command: tuple[str, ...],
    handler: str | None,
    url: str | None,
    directory: NodeDirectory,
    **job: Any,
) -> None:
    """Handle each event at least once, in a pool of processes.

    COMMAND gets the event on standard input, and acknowledges it by exiting 0. An event that fails
    every attempt goes to the channel dead.NAME.
    """
    from .tools.consumers import handlers

    if bool(command) == bool(handler):
        raise click.UsageError("give either --handler MODULE:FUNCTION or -- COMMAND.")
    with open_bus(directory, url) as bus:
        handlers.work(bus, channel, handler, command, **job)


@tidelog.group(cls=Commands, epilog=example("tidelog consumer list"))
def consumer() -> None:
    """See and move the positions of named consumers."""


@consumer.command("list", epilog=example("tidelog consumer list --json"))
@json_option
@dir_option
def consumer_list(as_json: bool, directory: NodeDirectory) -> None:
    """Show each consumer's filter and position, what waits for it, and what it is running."""
    from .tools.consumers.positions import print_consumers

    print_consumers(directory, as_json)


@consumer.command("reset", epilog=example("tidelog consumer reset billing --after 0"))
@click.argument("name")
@click.option("--after", metavar="CURSOR", required=True, help="0 is the oldest event kept.")
@dir_option
def consumer_reset(name: str, after: str, directory: NodeDirectory) -> None:
    """Move a consumer, back or on. Stop whatever reads with it first."""
    from .tools.consumers.positions import reset_consumer

    reset_consumer(directory, name, after)
    say(f"{name} goes on after {after}")


@consumer.command("remove", epilog=example("tidelog consumer remove billing"))
@click.argument("name")
@dir_option
def consumer_remove(name: str, directory: NodeDirectory) -> None:
    """Forget a consumer's filter and position."""
    from .tools.consumers.positions import reset_consumer

    reset_consumer(directory, name, None)
    say(f"removed consumer {name}")


@tidelog.group(cls=Commands, epilog=example("tidelog dead list mailer"))
def dead() -> None:
    """See the events that a consumer set aside, and run them again."""


@dead.command("list", epilog=example("tidelog dead list mailer"))
@click.argument("name")
@json_option
@dir_option
def dead_list(name: str, as_json: bool, directory: NodeDirectory) -> None:
    """Show the dead letters of the consumer NAME that no retry has resolved."""
    from .tools.consumers.dead_letters import print_dead_letters

    print_dead_letters(directory, name, as_json)


@dead.command("retry", epilog=example("tidelog dead retry mailer --id order-17"))
@click.argument("name")
@click.option("--id", help="Only the event with this id.")
@dir_option
def dead_retry(name: str, id: str | None, directory: NodeDirectory) -> None:
    """Run them again, in that consumer's pool alone."""
    from .tools.consumers.dead_letters import retry_dead_letters

    retry_dead_letters(directory, name, id)


@tidelog.group(cls=Commands, epilog=example("tidelog catalog list"))
def catalog() -> None:
    """List event types, with their owners and versions."""


@catalog.command("add", epilog=example("tidelog catalog add order.placed --owner shop --version 2"))
@click.argument("type")
@click.option("--owner", required=True, help="Who answers for this type.")
@click.option("--version", required=True, help="The version of its data.")
@click.option(
    "--status",
    type=click.Choice(["draft", "active", "deprecated"]),
    default="active",
    show_default=True,
    help="Only an active type can be published.",
)
@dir_option
def catalog_add(type: str, directory: NodeDirectory, **entry: Any) -> None:
    """Add a type, or replace it. Its events then carry the owner and version."""
    from .model.catalog import EventType
    from .tools.channels.catalog import set_type

    set_type(directory, type, EventType(**entry))
    say(f"added type {type}")


@catalog.command("list", epilog=example("tidelog catalog list"))
@json_option
@dir_option
def catalog_list(as_json: bool, directory: NodeDirectory) -> None:
    """Show each type, and the consumers that would get it."""
    from .tools.channels.catalog import list_types
    from .tools.common.tables import print_listing

    columns = "type", "owner", "version", "status", "consumers"
    print_listing(columns, list_types(directory), as_json)


@catalog.command("remove", epilog=example("tidelog catalog remove order.placed"))
@click.argument("type")
@dir_option
def catalog_remove(type: str, directory: NodeDirectory) -> None:
    """Take a type out of the catalog. Its events stay."""
    from .tools.channels.catalog import set_type

    set_type(directory, type, None)
    say(f"removed type {type}")


# Peers


@tidelog.command(epilog=example("tidelog key --dir gateway"))
@click.option("--new", is_flag=True, help="Replace the key. Every peer must then add it again.")
@dir_option
def key(new: bool, directory: NodeDirectory) -> None:
    """Print this node's public key."""
    from .transport.directory.keys import ensure_keys, format_key, replace_keys

    directory.create()
    click.echo(format_key((replace_keys if new else ensure_keys)(directory).public))
    if new and directory.is_locked():
        say("the running node keeps its old key. Restart it, and give the new one to its peers.")


@tidelog.group(cls=Commands, epilog=example("tidelog peer list"))
def peer() -> None:
    """List the nodes that this one shares events with."""


@peer.command("add", epilog=example("tidelog peer add hub --key KEY --address hub.example:7400"))
@click.argument("name")
@click.option("--key", required=True, help="What `tidelog key` prints on the peer.")
@click.option("--address", metavar="HOST:PORT", help="Where it listens. One side needs this.")
@link_options
@dir_option
def peer_add(directory: NodeDirectory, channel: tuple[str, ...], **fields: Any) -> None:
    """Add a peer, or replace the one with that name. Both sides add each other."""
    from .tools.peers.roster import add_peer
    from .transport.directory.edits import make_peer

    is_limited = bool(channel or fields["send"] or fields["receive"])
    add_peer(directory, make_peer(channels=channel, **fields), is_limited)


@peer.command("list", epilog=example("tidelog peer list", "tidelog peer list --silent 24h"))
@duration_option("--silent", "Only those not heard from for this long, with when they were.")
@json_option
@dir_option
def peer_list(silent: float | None, as_json: bool, directory: NodeDirectory) -> None:
    """Show each peer's key, address, grants and link flags."""
    from .tools.peers.roster import print_peers

    print_peers(directory, silent, as_json)


@peer.command("remove", epilog=example("tidelog peer remove hub"))
@click.argument("name")
@dir_option
def peer_remove(name: str, directory: NodeDirectory) -> None:
    """Stop sharing with a peer. The events that it sent stay."""
    from .transport.directory.edits import remove_party

    remove_party(directory, "peers", name)
    say(f"removed peer {name}. Older backups still admit it")


@tidelog.group(cls=Commands, epilog=example("tidelog invite list"))
def invite() -> None:
    """Let devices add themselves as peers, with `tidelog join`."""


@invite.command(
    "add",
    epilog=example(
        "tidelog invite add --address hub.example:7400 --receive 'readings.{name}' --uses 300"
    ),
)
@click.option("--address", metavar="HOST:PORT", required=True, help="Where they reach this node.")
@link_options
@click.option("--uses", type=click.IntRange(1), metavar="N", default=1, show_default=True)
@duration_option("--expires", "How long it is good for.", "24h")
@click.option("--name", help="Fix the joiner's name, as to take over a removed peer's.")
@dir_option
def invite_add(directory: NodeDirectory, channel: tuple[str, ...], **fields: Any) -> None:
    """Print a token. In its grants, {name} stands for the name of whoever joins."""
    from .tools.peers.invitations import invite

    if not (channel or fields["send"] or fields["receive"]):
        raise click.UsageError("give its grants, with --receive, --send or --channel.")
    click.echo(invite(directory, channels=channel, **fields))


@invite.command("list", epilog=example("tidelog invite list --json"))
@json_option
@dir_option
def invite_list(as_json: bool, directory: NodeDirectory) -> None:
    """Show each invitation's uses, expiry and grants. Tokens are not kept."""
    from .tools.common.tables import print_listing
    from .tools.peers.invitations import InvitationRow, list_invitations

    print_listing(InvitationRow.__struct_fields__, list_invitations(directory), as_json)


@invite.command("remove", epilog=example("tidelog invite remove 3fa9c2d1"))
@click.argument("id")
@dir_option
def invite_remove(id: str, directory: NodeDirectory) -> None:
    """Make a token useless. Peers that joined with it stay."""
    from .transport.directory.invitations import remove_invitation

    remove_invitation(directory, id)
    say(f"removed invitation {id}")


@tidelog.command(epilog=example("tidelog join TOKEN --name gw7", "tidelog join - --timeout 1d"))
@click.argument("token")
@click.option("--name", help="This node's name.  [default: made from its key]")
@duration_option("--timeout", "Keep trying to reach the inviter for this long.", "10s")
@dir_option
def join(token: str, name: str | None, timeout: float, directory: NodeDirectory) -> None:
    """Become a peer of the node that made TOKEN. With -, read it from standard input."""
    from .tools.peers import joining

    joining.join(directory, token, name, timeout)


@tidelog.group(cls=Commands, epilog=example("tidelog client list"))
def client() -> None:
    """List the keys that may publish and read from other machines."""


@client.command("add", epilog=example("tidelog client add wall --key KEY --read 'readings.*'"))
@click.argument("name")
@click.option("--key", required=True, help="What `tidelog key` prints on the client.")
@patterns_option("--read", "Let it read these channels.")
@patterns_option("--write", "Let it publish to these channels.")
@click.option("--subject", help="Let it read and publish only this subject's events.")
@dir_option
def client_add(directory: NodeDirectory, **fields: Any) -> None:
    """Add a remote client, or replace the one with that name. It has only the rights given."""
    from .model.grants import RemoteClient
    from .transport.directory.edits import add_party

    add_party(directory, RemoteClient(**fields))
    rights = "" if fields["read"] or fields["write"] else ", with no rights. Use --read and --write"
    say(f"added client {fields['name']}{rights}")


@client.command("list", epilog=example("tidelog client list"))
@dir_option
def client_list(directory: NodeDirectory) -> None:
    """Show each client's key and grants."""
    from .tools.common.tables import print_table
    from .transport.directory.config import load_roster

    directory.require()
    rows = [(c.name, c.read, c.write, c.subject, c.key) for c in load_roster(directory).clients]
    print_table(("client", "read", "write", "subject", "key"), rows)


@client.command("remove", epilog=example("tidelog client remove wall"))
@click.argument("name")
@dir_option
def client_remove(name: str, directory: NodeDirectory) -> None:
    """Take away a client's rights, on open connections too."""
    from .transport.directory.edits import remove_party

    remove_party(directory, "clients", name)
    say(f"removed client {name}")


@tidelog.command(
    epilog=example("tidelog sync --peer hub --timeout 10m", "tidelog sync --via /media/stick")
)
@click.option("--peer", "name", metavar="NAME", help="Only this peer.  [default: every peer]")
@duration_option("--timeout", "Give up after this long.", "60s")
@click.option(
    "--via", metavar="FOLDER", type=click.Path(), help="Use files here, as on a stick, and no link."
)
@dir_option
def sync(name: str | None, timeout: float, via: str | None, directory: NodeDirectory) -> None:
    """Wait until this node and its peers each hold all that the other had.

    With --via, take in what the folder holds for this node, and leave there what the peer lacks.
    """
    if via is not None:
        require_extra("carry")
        from .tools.carry import sync_via

        sync_via(directory, via, name)
        return
    from .tools.peers import syncing

    with open_bus(directory) as bus:
        syncing.sync(bus, name, timeout)


# Looking after the journal


@tidelog.command(epilog=example("tidelog verify"))
@dir_option
def verify(directory: NodeDirectory) -> None:
    """Check every stored byte, whether the node is running or not."""
    from .tools.node import upkeep

    say(upkeep.verify(directory))


@tidelog.command(epilog=example("tidelog stop && tidelog repair && tidelog start"))
@dir_option
def repair(directory: NodeDirectory) -> None:
    """Set damaged bytes aside and keep every good record. Peers then refill the gap."""
    from .tools.node import upkeep

    for line in upkeep.repair(directory):
        say(line)


@tidelog.command(epilog=example("tidelog backup /mnt/usb/monday"))
@click.argument("dest", type=click.Path())
@dir_option
def backup(dest: str, directory: NodeDirectory) -> None:
    """Copy the node, running or not, to a new directory that a node can run in."""
    from .tools.node import upkeep

    say(upkeep.backup(directory, NodeDirectory(dest)))


@tidelog.command(epilog=example("tidelog trim --before 30d"))
@click.option(
    "--before",
    required=True,
    metavar="TIME",
    type=lambda text: parse_moment(text, time.time()),
    help="An age such as 30d, a date, or RFC 3339.",
)
@dir_option
def trim(before: float, directory: NodeDirectory) -> None:
    """Remove the files from before a time, but for what policies spare. Works on a full disk."""
    from .tools.node import upkeep

    for line in upkeep.trim(directory, before):
        say(line)


# Services


@tidelog.command(
    epilog=example("tidelog http", "tidelog http --listen 0.0.0.0:8080 --token-file t")
)
@click.option("--listen", metavar="HOST:PORT", default="127.0.0.1:7480", show_default=True)
@click.option(
    "--token-file", metavar="FILE", help="Require this bearer token. Needed off loopback."
)
@click.option(
    "--allow-origin",
    "origins",
    metavar="ORIGIN",
    multiple=True,
    help="Let pages from here use it, as in https://shop.example. May be repeated.",
)
@dir_option
def http(
    listen: str, token_file: str | None, origins: tuple[str, ...], directory: NodeDirectory
) -> None:
    """Serve events, health, metrics and a live console over HTTP."""
    require_extra("http")
    from .tools.http.server import serve

    serve(directory, listen, token_file, origins=origins)


@tidelog.group(cls=Commands, epilog=example("tidelog bridge mqtt --help"))
def bridge() -> None:
    """Exchange events with another system."""


def bridge_options(command: F) -> F:
    return together(
        click.argument("url"),
        click.option("--consumer", metavar="NAME", required=True, help="The bridge's name."),
        click.option(
            "--in",
            "ins",
            metavar="FILTER=CHANNEL",
            multiple=True,
            help="Store these messages. {1} is what the first wildcard matched. May be repeated.",
        ),
        click.option("--password-file", metavar="FILE", help="Or set TIDELOG_BRIDGE_PASSWORD."),
        click.option("--tls-ca", metavar="FILE", help="Trust this certificate authority."),
        click.option("--tls-cert", metavar="FILE", help="Present this client certificate."),
        click.option("--tls-key", metavar="FILE", help="The client certificate's key."),
    )(command)


@bridge.command(
    "mqtt",
    epilog=example("tidelog bridge mqtt localhost --consumer site --in 'site/+/alarm=alarms.{1}'"),
)
@bridge_options
@click.option(
    "--out",
    "outs",
    metavar="PATTERN=TOPIC",
    multiple=True,
    help="Send these channels to TOPIC/SUBJECT. May be repeated.",
)
@click.option("--client-id", metavar="ID", help="[default: made from the node's key and NAME]")
@click.option("--protocol", type=click.Choice(["5", "3.1.1"]), help="[default: 5 if possible]")
@dir_option
def bridge_mqtt(directory: NodeDirectory, **options: Any) -> None:
    """Exchange events with an MQTT broker. URL is mqtt[s]://[USER[:PASSWORD]@]HOST[:PORT]."""
    require_extra("mqtt")
    from .tools.bridge.mqtt import bridge_mqtt

    bridge_mqtt(directory, **options)


@bridge.command(
    "nats", epilog=example("tidelog bridge nats nats://hq:4222 --channel 'orders.*' --consumer hq")
)
@bridge_options
@click.option("--channel", metavar="PATTERN", help="Forward these channels.")
@click.option("--prefix", default="tidelog", show_default=True, help="Subjects are PREFIX.CHANNEL.")
@click.option("--domain", metavar="NAME", help="The JetStream domain, if not the server's own.")
@click.option("--creds", metavar="FILE", help="A NATS credentials file.")
@dir_option
def bridge_nats(directory: NodeDirectory, **options: Any) -> None:
    """Exchange events with NATS JetStream.

    URL may hold USER:PASSWORD@ or TOKEN@. Put commas between the servers of a cluster.
    """
    require_extra("nats")
    from .tools.bridge.nats import bridge_nats

    bridge_nats(directory, **options)


# Seeing for yourself


@tidelog.command(epilog=example("tidelog demo"))
@dir_option
def demo(directory: NodeDirectory) -> None:
    """Watch a gateway go offline, overflow its disk and return, in a temporary folder."""
    from .tools.demo.story import run_demo

    run_demo()


@tidelog.command(epilog=example("tidelog chaos --nodes 5 --duration 10m --seed 7"))
@click.option("--nodes", type=click.IntRange(1, 32), default=3, show_default=True, metavar="N")
@duration_option("--duration", "How long to go on breaking things.", "30s")
@click.option("--seed", type=int, metavar="N", help="Repeat an earlier run's faults.")
@json_option
@dir_option
def chaos(
    nodes: int, duration: float, seed: int | None, as_json: bool, directory: NodeDirectory
) -> None:
    """Kill, pause and cut off real nodes in a temporary folder, then check every promise."""
    from .tools.chaos import run_chaos

    sys.exit(0 if run_chaos(nodes, duration, seed, as_json) else EXIT_FAILED)


def fail(code: str, message: str, status: int) -> NoReturn:
    flush_or_silence_stdout()
    say(f"error: {code}: {message}")
    sys.exit(status)


def main() -> None:
    replace_closed_streams()
    try:
        tidelog(prog_name="tidelog", standalone_mode=False)
    except click.exceptions.NoArgsIsHelpError as error:
        click.echo(error.format_message(), err=True)
        sys.exit(EXIT_USAGE)
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "tidelog"
        fail("usage", f"{error.format_message()} See `{command} --help`.", EXIT_USAGE)
    except TidelogError as error:
        is_unknown = isinstance(error, OutcomeUnknownError | TooFewCopiesError)
        fail(error.code, str(error), EXIT_UNKNOWN if is_unknown else EXIT_FAILED)
    except OSError as error:
        fail("io_error", f"{error}.", EXIT_FAILED)
