import os
import signal


def launch() -> None:
    # Imports take a moment, in which Ctrl-C would end in a traceback.
    usual = signal.signal(signal.SIGINT, signal.SIG_DFL)
    # We fork only to exec. gRPC's handlers would restart its threads, and hang if they cannot.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    from tilewire.cli.surroundings import open_closed_streams, raise_file_limit

    open_closed_streams()
    raise_file_limit()
    from tilewire.cli.main import main

    signal.signal(signal.SIGINT, usual)
    main(prog_name="tilewire")


if __name__ == "__main__":
    launch()
