# These are the seeds from which the target invents varied prompts (data.invent: tasks).
#
# A prompt is drawn from a task, in proportion to the task's share. In a prompt:
#   {name}       is a random entry of that slot, which may hold further slots
#   {number}     is a random whole number
#   {target:N}   is where the target continues the user's turn, for up to N tokens; a prompt has at most one
#   {others}     is, after that, the passages that the target wrote for a few other prompts, which makes a long context
# A chat gets one of its task's follow-ups as a second turn, with the probability follow_up_share.

tasks:
  open:
    share: 14
    prompts:
      - "{target:96}"
      - "{request_opening}{target:48}"
    follow_up_share: 0.15
    follow_ups:
      - Can you say that more briefly?
      - Give me a concrete example.
      - What are the drawbacks?
      - Now explain it to {audience}.
      - Turn your answer into a numbered list.

  question:
    share: 16
    prompts:
      - "{question_opening}{target:14}"
      - "{lower_question_opening}{target:10}"
      - "Tell me about {entity}."
      - "What is {entity} known for?"
      - "Explain {topic} to {audience}."
      - "How does {topic} relate to {topic}?"

  writing:
    share: 10
    prompts:
      - "Write {form} about {topic}."
      - "Write {form} about {person} in {place}. Make it {tone}."
      - "Draft a {tone} email to {person} about{target:20}"
      - "You are {role}. Stay in character, and tell me what you think of {topic}."
      - "Imagine that you are {role}{target:40}"
    follow_up_share: 0.25
    follow_ups:
      - Rewrite it so that it sounds more {tone}.
      - Cut that to half its length.
      - Now set it in {place}, and keep the rest.
      - Criticise what you wrote, and suggest improvements.

  summary:
    share: 14
    prompts:
      - "{summary_request}\n\n{passage_opening}{target:200}"
      - "{passage_opening}{target:200}\n\n{summary_request}"
      - "{summary_request} {passage_opening}{target:160} {others}"

  passage_question:
    share: 11
    prompts:
      - "{passage_opening}{target:160}\n\n{passage_question}"
      - "Answer from the text alone. {passage_question}\n\n{passage_opening}{target:160}"
      - "{encyclopedia_opening}{target:120}\n{others}\n{passage_question}"

  editing:
    share: 4
    prompts:
      - "{editing_request}\n\n{passage_opening}{target:80}"

  translation:
    share: 8
    prompts:
      - "Put this into English: {foreign_opening}{target:24}"
      - "Translate the following text into English.\n{foreign_opening}{target:32}"
      - "What does this mean in English? {foreign_opening}{target:20}"
      - "Translate into {language}: {passage_opening}{target:20}"

  mathematics:
    share: 13
    prompts:
      - "{name} has {number} {things}{target:56}"
      - "{name} buys {number} {things} for ${number} each{target:56}"
      - "A {business} sells {number} {things} every {period}{target:56}"
      - "{name} earns ${number} per {period}{target:56}"
      - "There are {number} {things} in a {business}. {name} takes {number}% of them, and {name} brings {number} more. How many are there now?"
      - "{name} is {number} years older than {name}{target:40}"
      - "{math_opening}{target:40}"
    follow_up_share: 0.1
    follow_ups:
      - Check your answer step by step.
      - What changes if the first number is {number}?

  code:
    share: 7
    prompts:
      - "Write a {programming_language} function that{target:32}"
      - "Implement {algorithm} in {programming_language}."
      - "{code_request}\n\n```python\n{code_opening}{target:96}\n```"
    follow_up_share: 0.3
    follow_ups:
      - Add error handling, and show the whole code again.
      - Rename the variables so that they are clearer.
      - Write tests for it.
      - What is its time complexity?

  json:
    share: 3
    prompts:
      - "List the people, places and dates in this text as JSON.\n\n{passage_opening}{target:80}"
      - "Return a JSON object that describes {entity}. Write nothing else."
      - "Make a JSON array of {things}, each with a name, a price and a description."

slots:
  person: ["{name} {surname}", "Dr. {name} {surname}", "Mr. {surname}", "Ms. {surname}"]
  name: [Aisha, Ben, Carla, Darius, Elena, Farid, Grace, Hiro, Ingrid, Jamal, Kate, Luis, Mei, Noah, Olga, Priya, Quentin,
         Rosa, Sam, Tariq, Uma, Victor, Wendy, Xavier, Yusuf, Zoe, Tom, Maria, Jack, Lily, Peter, Hannah, Oscar, Nina]
  surname: [Abbott, Banerjee, Castellano, Dubois, Eriksen, Fitzgerald, Gallagher, Hoffmann, Ivanov, Jablonski, Kowalczyk,
            Lindqvist, McAllister, Nakamura, Okafor, Petrakis, Quigley, Rasmussen, Sandoval, Thackeray, Underwood,
            Vasquez, Whitfield, Yamamoto, Zimmerman, Brown, Clarke, Davies, Murphy, Singh, Walker, Chen]
  place: [Aberdeen, Accra, Adelaide, Alaska, Amsterdam, Atlanta, Bangkok, Barcelona, Belfast, Bogota, Boston, Cairo,
          California, Cardiff, Chicago, Delhi, Denver, Dublin, Florida, Geneva, Hanoi, Istanbul, Jakarta, Kyoto, Lagos,
          Lisbon, Liverpool, London, Manchester, Melbourne, Montreal, Moscow, Nairobi, Naples, Ohio, Oslo, Paris, Peru,
          Seoul, Texas, Toronto, Vienna, Warsaw, Washington]
  weekday: [Monday, Tuesday, Wednesday, Thursday, Friday, Saturday, Sunday]
  month: [January, February, March, April, May, June, July, August, September, October, November, December]
  year: ["1648", "1789", "1815", "1863", "1905", "1921", "1944", "1957", "1969", "1976", "1984", "1992", "1998", "2003",
         "2009", "2012", "2016", "2019"]
  topic: [photosynthesis, inflation, plate tectonics, vaccination, black holes, machine learning, the water cycle,
          democracy, jazz, sleep, encryption, evolution, remote work, supply chains, solar power, chess openings,
          sourdough baking, marathon training, the stock market, coral reefs, ancient trade routes, free will, volcanoes,
          social media, antibiotics, electric cars, city planning, bird migration, taxation, opera, the immune system,
          probability, gardening, copyright law, space travel, meditation, recycling, childhood friendship, a job interview,
          a lost dog, film editing, climate change, video games, bridges, fermentation, moving abroad, football tactics]
  entity: [the Roman Empire, Marie Curie, the Amazon River, the Beatles, Mount Kilimanjaro, the United Nations, Shakespeare,
           the Apollo program, Nelson Mandela, the Olympic Games, the French Revolution, Star Wars, the Panama Canal,
           Beethoven, the Cold War, Jane Austen, the World Cup, Genghis Khan, the Supreme Court, Saturn, Frida Kahlo,
           the Ottoman Empire, Harry Potter, the Great Barrier Reef, Abraham Lincoln, Buddhism, Nintendo, "{place}"]
  audience: [a child, a beginner, an expert, a sceptical manager, a history student, my grandmother]
  tone: [formal, friendly, funny, gloomy, persuasive, calm, dramatic, concise]
  role: [a ship's captain, a detective, a physics teacher, a travel guide, a medieval baker, a football coach, a doctor,
         a film critic, a robot, a lawyer, a stand-up comedian, an old tree]
  form: [a short story, a poem, a blog post, a news report, a product review, a speech, a dialogue, an essay, an outline,
         an advertisement, a diary entry, a lesson plan, a letter]
  request_opening: [Describe, Compare, Suggest, Create a, Give me, Help me, I need, Can you, List, Discuss, Design a,
                    Suppose that, Which of these, My friend says, Evaluate, What would happen if]
  question_opening: [Who was the, Who wrote, Who won the, Who invented, When did, When was the, Where is, Where does,
                     Which country, What is the name of, What is the meaning of, What year did, How many, How long does,
                     Why do, Why did, What causes, What is the difference between]
  lower_question_opening: [who is the, who plays, who sang, who won, when did the, when is the, where was, where do,
                           what is the, what does, how many, which]
  passage_opening: ["{news_opening}", "{news_opening}", "{encyclopedia_opening}", "{encyclopedia_opening}", "{other_opening}"]
  news_opening:
    - "Police in {place} said on {weekday} that {person}"
    - "{person}, {number}, from {place}, was"
    - "A court in {place} heard on {weekday} how"
    - "Officials in {place} announced on {weekday}"
    - "{place} beat {place} on {weekday} night, after {person}"
    - "The manager of the {place} club, {person}, has"
    - "Scientists at the University of {place} have found"
    - "Shares of {surname} Industries fell {number} percent on {weekday} after"
    - "The singer {person} has revealed"
    - "A mother from {place} has told how"
    - "The president said on {weekday} that {place}"
    - "Heavy storms hit {place} last {weekday}, and"
  encyclopedia_opening:
    - "{name} {surname} (born {month} {year}) is a"
    - "The Battle of {place} was fought in {month} {year} between"
    - "The {surname} River is"
    - "\"{name}\" is a song recorded in {year} by"
    - "The {surname} Affair is a {year} film directed by {person}"
    - "The {year} season of the {place} league was"
    - "{name} and {name} is a television series that"
    - "The history of {entity} begins"
    - "The study of {topic} is"
    - "The {surname} Act of {year} was"
    - "The population of {place} was"
  other_opening:
    - "Hi {name},\n\nI am writing to let you know that"
    - "Minutes of the meeting on {weekday}: {person} reported"
    - "I bought this last {month}, and"
    - "It was already dark when {name} reached {place}"
    - "Abstract: We study {topic}"
  summary_request:
    - Summarize the following text.
    - Give me a summary of this article.
    - What are the main points here?
    - "Sum this up in three sentences:"
    - Write a short summary.
    - "TL;DR please:"
  passage_question:
    - Who is this about?
    - When did it happen?
    - where did this take place
    - What happened, and why?
    - Which numbers are mentioned, and what do they mean?
    - who is mentioned first
    - What does the text say about {place}?
    - what was the outcome
  editing_request:
    - Fix the grammar of this text.
    - Rewrite this so that it is more {tone}.
    - Turn this into bullet points.
    - Paraphrase the following.
  language: [German, French, Spanish, Italian, Portuguese, Dutch]
  foreign_opening:
    - "Die Stadt {place} hat am Montag"
    - "Nach Angaben der Polizei wurde {person}"
    - "Wir haben nicht genug Zeit, um"
    - "Der Vorsitzende {surname} sagte, dass die"
    - "Im Jahr {year} war es für viele Menschen"
    - "Es ist noch nicht klar, ob"
    - "Le gouvernement a annoncé que"
    - "Selon {person}, il n'y a pas de"
    - "Depuis {year}, les habitants de {place}"
    - "El equipo de {place} ganó"
    - "No sabemos todavía por qué"
    - "La empresa de {surname} ha decidido"
    - "Ieri sera a {place} è stato"
    - "De gemeente wil dat de"
  things: [apples, books, marbles, tickets, cookies, chairs, stamps, bottles, pencils, eggs, shirts, toy cars, plants, pizzas]
  business: [bakery, farm, school, shop, library, factory, restaurant, market]
  period: [hour, day, week, month]
  math_opening: ["Solve for x: {number}x +", "What is the probability that", "Find the area of a", "A train travels {number}",
                 "If f(x) =", "The sum of two numbers is {number}", "A rectangle is {number}", "Prove that"]
  programming_language: [Python, Python, Python, JavaScript, Java, C++, SQL, Rust, Bash]
  algorithm: [binary search, merge sort, a linked list, a prime sieve, an LRU cache, breadth-first search, a word counter,
              matrix multiplication, a palindrome check, a CSV reader, a stack, a bank account class]
  code_request: [Find the bug in this code., Explain what this code does., Add comments to this code., Make this faster.]
  code_opening: ["def", "class", "import os\n\ndef", "import numpy as np\n\ndef", "def parse_", "def find_"]
