"""The OpenAI-compatible server. docs/serving/server.md describes how to use it.

A chat request takes this path:

1. `run.Server`, which is uvicorn, passes it to the application that `app.create_app` has built.
2. `middleware.GuardMiddleware` checks the API key, reads the body and runs the route in a task of its own.
3. `body.BodyRoute` parses the body into a `ChatRequest`, and FastAPI calls `routes.chat.chat_completions`.
4. `routes.chat.start_chat` admits the request (`service.Service.admit`), builds the prompt (`conversation.chat_prompt`)
   and chooses a grammar and a parser for tool calls and reasoning (`parsing.AnswerFormat.plan`).
5. In a thread, `generation.Generation.submit` calls `LLM.generate_async`, which tokenizes the prompt and queues it.
6. Iterating over the `Generation` gives the new text of each step. `routes.chat.Chat` parses it into `ChatDelta`s.
7. The route sends them as server-sent events (`streaming.EventStream`), or as one JSON body.

When the route's task ends, also because the client has disconnected, its requests in the engine are aborted.
"""
