// Calls the engine as an AI SDK program does, with the default OpenAI provider, and prints what it got.
import { openai } from "@ai-sdk/openai";
import { embedMany, generateText, Output, stepCountIs, streamText, tool } from "ai";
import { z } from "zod";

const add = tool({ inputSchema: z.object({ a: z.number() }), execute: async ({ a }) => a + 1 });
const loop = { model: openai("agent"), prompt: "1 + 1?", tools: { add }, stopWhen: stepCountIs(3) };

async function summary(result) {
  const steps = await result.steps;
  return { text: await result.text, reasoning: steps[0].reasoningText, steps: steps.length };
}

const output = Output.object({ schema: z.object({ city: z.string() }) });
const local = streamText({ model: openai("a"), prompt: "hi", temperature: 0, maxOutputTokens: 16 });
const { embeddings } = await embedMany({ model: openai.embedding("text-embedding-3-small"), values: ["a", "b"] });
console.log(
  JSON.stringify({
    generated: await summary(await generateText(loop)),
    streamed: await summary(streamText(loop)),
    object: (await generateText({ model: openai("agent"), prompt: "Where?", output })).output,
    local: await local.text,
    widths: embeddings.map((vector) => vector.length),
  }),
);
