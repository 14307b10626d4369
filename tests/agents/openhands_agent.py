"""An OpenHands program whose user allows everything, denies `./check`, or sends a stop message while it runs.

It runs in OpenHands' own environment.
"""

import os
import sys
import threading
import time
from pathlib import Path

from openhands.sdk import LLM, Conversation
from openhands.sdk.conversation.state import ConversationExecutionStatus, ConversationState
from openhands.sdk.security.confirmation_policy import AlwaysConfirm
from openhands.tools.preset.default import get_default_agent

agent = get_default_agent(llm=LLM.load_from_env(), cli_mode=True)
conversation = Conversation(agent=agent, workspace=Path.cwd(), visualizer=None)
conversation.send_message(os.environ["TASK"])


def deny_check():
    conversation.set_confirmation_policy(AlwaysConfirm())
    while conversation.state.execution_status != ConversationExecutionStatus.FINISHED:
        pending_actions = ConversationState.get_unmatched_actions(conversation.state.events)
        if any(event.action.command == "./check" for event in pending_actions):
            conversation.reject_pending_actions("Not that one.")
        conversation.run()


def stop_during_check():
    def send_stop():
        while not Path("checking").exists():
            time.sleep(0.05)
        threading.Timer(1, Path("stop-was-sent").touch).start()
        conversation.send_message(os.environ["STOP"])

    threading.Thread(target=send_stop, daemon=True).start()
    conversation.run()


{"allow": conversation.run, "deny": deny_check, "stop": stop_during_check}[sys.argv[1]]()
